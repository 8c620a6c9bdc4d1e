"""How image transforms run: each gives a stage, and a field's stages take its frames one after another."""
