"""ZeRO's three verbs on a unit (gather, release, reduce), and the hooks that call them."""
