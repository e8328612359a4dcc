"""Any model in or out: opening, loading, importing and exporting."""
