"""The MXNet faces of streams: iterators, loaders, datasets and minibatches."""
