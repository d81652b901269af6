"""From a scaled loss to updated weights: loss scale, master weights, unscaling and skipping."""
