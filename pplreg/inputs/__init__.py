"""Corpora and models: fetching, converting, generating and caching them."""
