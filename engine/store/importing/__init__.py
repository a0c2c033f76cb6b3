"""Take the features of TRIDENT, CLAM and STAMP into a store."""
