"""From sources to feature files.

The calling process plans and keeps the records: `embedder`, `plan`, `dispatch`, `worker`.
A worker process for each device reads and encodes: `server`, `job`, `batches`, then `cpu` or `cuda`.
"""
