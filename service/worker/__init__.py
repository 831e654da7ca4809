"""The inference worker. A request flows: app, bodies, protocol, runner, hosted model."""
