"""The measured rates of the regression gate."""
