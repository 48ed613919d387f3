"""Finding, installing and configuring ZLUDA, and filling its cache."""
