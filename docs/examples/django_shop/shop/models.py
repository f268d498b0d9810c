from django.db import models


class Order(models.Model):
    email = models.EmailField()
    cents = models.PositiveIntegerField()
    status = models.CharField(max_length=20, default="placed")


class Charge(models.Model):
    """No constraint keeps an order from having two. The step that makes one happens once."""

    order = models.ForeignKey(Order, models.PROTECT, related_name="charges")
    cents = models.PositiveIntegerField()
