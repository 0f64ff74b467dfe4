"""Compiles one graph, and runs it.

`pipeline` is the compiler in one function. Its stages are in `planning`, `choosing`, `verifying` and `racing`, which
times kernels with a `kernel_clock`. `settings` holds the user's options. With `precision`, `narrowing` first picks each
layer's format by its `layer_times`, and the graph gets `narrow_inputs`.

A call goes from a `graph_runner`, which holds Dynamo's graph, to its `program`, which copies the call's tensors into
the bound `inputs` and replays the CUDA graph of its `executable`. `recompute` gives gradients to a graph compiled for
inference.

A `training_call` goes through `autograd_function` and a `training_program` instead, and replays two `passes`.
`returned_activations`, `rerun` and `batched_gradients` serve the uses of autograd that those passes alone cannot.

`step_calls` makes what a training step's trace has deferred, if it can as a `whole_step`, with our `optimizer`.

A graph whose sizes vary has a `padded_runner` for each of its `buckets`. The `bucket_cache` chooses among them,
`covering` picks those for a range, and `bucket_jobs` build them in the `background`. A bucket's graph is in
`padded_graph`, and its program in `padded_program`, or for training in `padded_training`.

`bench`, `plan_bench` and `timed_calls` give the tuner a kernel, a plan or a whole graph to time.
"""
