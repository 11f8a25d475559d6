"""What users hold: labelled views of the layers below."""
