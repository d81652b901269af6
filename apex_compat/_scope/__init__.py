"""Cast state, replay and repair. Nothing here knows of a model, an optimizer or an opt level."""
