import pytest

from d2dist.launcher.diagnosis import Report, diagnose, report_of


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("[../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1", "cut off"),
        ("[../gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 5000ms", "timed out"),
        ("NCCL error in: NCCLUtils.hpp:317, unhandled system error\nncclSystemError", "cut off"),
        ("NCCL error in: ProcessGroupNCCL.cpp:3356\nncclInvalidArgument: Invalid value", "raised"),
        ("Input tensor data type is not supported for NCCL process group: Short", "raised"),
        ("Could not run 'c10d::allreduce_' with arguments from the 'Meta' backend", "raised"),
        ("The libuv TCPStore backend does not support initialization with an listen fd", "raised"),
    ],
)
def test_a_wrong_call_is_no_network_fault(text, state):
    assert report_of(RuntimeError(text)).state == state


@pytest.mark.parametrize("text", ["Connection reset by peer", "NCCL timeout in gloo/transport/tcp"])
def test_what_a_user_raises_is_no_network_fault(text):
    with pytest.raises(RuntimeError) as caught:
        raise RuntimeError(text)
    assert report_of(caught.value).state == "raised"


def test_a_rank_that_is_a_collective_ahead_is_not_called_stuck():
    reports = {
        0: Report("running", "loss.cpu()", collectives=8),
        1: Report("running", "next(loader)", collectives=7),
        2: Report("timed out"),
    }
    text = diagnose(reports, "rank {}".format)
    assert text.startswith("rank 1 is stuck")
    assert "loss.cpu()" not in text
