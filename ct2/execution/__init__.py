"""What a running stage uses: its context, its fingerprint, and the records of earlier stages."""
