# impasto serve --models examples/models.yaml
# A request chooses with "model". One that names none goes to the first model that serves its route.
models:
  demo:
    model_path: demo
    model_alias: [dall-e-3]
  draft:
    model_path: demo
    num_inference_steps: 8
    max_queue_size: 32
  words:
    graph: examples/graph/words.yaml
