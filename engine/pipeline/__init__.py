"""From sources to feature files.

The calling process plans and keeps the records: `embedder`, `plan`, `dispatch`, `progress`, `report`.
It keeps its workers alive: `crew`, `worker`, `process`, `gate`, `watchdog`, `control`; on Ray, `cluster`,
`membership` and `host`. What passes between the two sides is in `task`.
A worker process for each device reads and encodes: `server`, `service`, `job`, `choose`, `decoders`, `batches`,
`stopwatch`, and a `runner`, which is `cpu` or `cuda`.
"""
