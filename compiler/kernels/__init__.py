"""Generates Triton source for a kernel's spec. `registry` lists the candidates, which `anchors` write via `writer`."""
