"""Speed and memory, as ratios against the best peer. See docs/benchmarks.md."""
