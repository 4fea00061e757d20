"""The pieces that methods are made of. Whatever changes in a part is one of its buffers."""
