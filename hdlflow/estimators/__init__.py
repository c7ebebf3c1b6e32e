"""The scikit-learn estimators: one per model family, over shared tuning and calibration."""
