"""Running the work that is not skipped as fast as the device allows. Only torch is known here."""
