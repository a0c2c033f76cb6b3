"""Supervision: slides are read in child processes, so that a decoder's crash or hang costs one slide and not the run.

`process.py` starts and watches one child, which runs `child.py`. `worker.py` restarts it and finds the call that
killed it. `pool.py` shares tasks among workers. `cluster.py` puts the child on a node of a Ray cluster.
"""
