"""Why a wrong model still covers, or is about to stop."""
