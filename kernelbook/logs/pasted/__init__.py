"""What people type and edit: tables by hand, labels and prose. All the guessing is here."""
