"""HTTP plumbing under the routes: the guard middleware, body parsing, uploads, streams and the /docs page."""
