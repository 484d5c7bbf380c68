"""Methods that learn: `fit(atlases) -> Model` never sees a target, and `apply(model, case)` labels one."""
