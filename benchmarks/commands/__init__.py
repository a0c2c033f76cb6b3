"""Every command, its Python call and its peers, at three sizes."""
