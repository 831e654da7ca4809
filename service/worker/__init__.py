"""The inference worker. A request passes through its four folders in this order:

- `http` accepts the connection, checks who is asking, and reads the body;
- `protocols` turns the body into a model's arguments, and later its result into an answer;
- `scheduling` queues the request, gives it a thread, and batches its calls with those of others;
- `hosting` calls the model's function, which it has warmed so that nothing compiles.

All that runs in a child process, one for each release of the models, which starts in `child` and
`serving`. Its parent holds the port: that is `server` or `on_ray`, which use `releases`.
"""
