"""Assembles a run from a config. No folder below this one but `config/` sees a DictConfig."""
