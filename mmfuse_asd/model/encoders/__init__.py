"""What encoders share: their interface and registry, and the parts that the built-in ones are made of."""
