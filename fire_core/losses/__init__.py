"""Training losses. All have static shapes and never synchronize with the device."""
