"""The engine as a rollout of verl, which loads `trueroll.verl.plugin`. Nothing else imports this package."""
