"""Request and response models, for validation and for the OpenAPI document."""
