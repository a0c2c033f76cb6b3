"""The feature store: `STORE/<encoder>/<slide id>.h5`, with a record and an overlay for each slide."""
