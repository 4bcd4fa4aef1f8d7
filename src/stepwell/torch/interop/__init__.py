"""The only code that reads the call stack, or knows Trainer, Lightning, ZeRO or GradScaler."""
