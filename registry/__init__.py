"""Model versions in the serving folder: their manifests, pushing, rollback and retention."""
