"""The studies behind `nested-q reproduce`."""
