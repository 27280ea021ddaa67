"""Keep a copy of the healthy training state, and choose what to change after a rollback."""
