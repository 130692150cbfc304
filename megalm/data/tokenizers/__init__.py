"""Tokenizers of every kind behind one interface: finding, learning and converting them."""
