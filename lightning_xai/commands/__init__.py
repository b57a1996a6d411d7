"""The subcommands of `lightning-xai`. They read stored runs, and import no torch."""
