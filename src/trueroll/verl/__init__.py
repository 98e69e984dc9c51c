"""A rollout and an exact actor for verl, which loads `trueroll.verl.plugin`. Nothing else imports this."""
