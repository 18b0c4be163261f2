"""Export trained models to bundles. Training imports nothing from here, so an edit retrains nothing."""
