"""From sampled tokens to a request's reader: detokenization, logprobs and the output queue."""
