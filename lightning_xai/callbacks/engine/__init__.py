"""The recording of a pass, which all callbacks of a Trainer share."""
