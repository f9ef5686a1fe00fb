"""Find where slow calls spend their time, by sampling the stacks that `diagnostics` reads."""
