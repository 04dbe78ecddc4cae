"""What dashtrain costs, beside its peers. `docs/performance.md` has the results and the method."""
