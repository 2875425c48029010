"""The layers that the families are built from. Start at decoder_layer.py."""
