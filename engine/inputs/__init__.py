"""From what the user names to a list of `source.Source`: folders, manifests, patches, fingerprints, shards."""
