"""A whole study from one TOML file. In reading order: `config`, `holdout`, `run`, `tasks`, `report`."""
