"""From a call to its result: route it, compile, plan, pad, run and trim. Start with `engine.py`."""
