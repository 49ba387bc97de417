"""What lmbucket is measured against, each set up as well as we know how."""
