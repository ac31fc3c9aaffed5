"""What every part of a run uses: its settings, its jobs, the clocks, and compiling ahead."""
