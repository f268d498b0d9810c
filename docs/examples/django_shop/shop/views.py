from django.db import transaction
from django.forms import modelform_factory
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from trio_durable.django import resolve, start

from .models import Order
from .workflows import checkout

OrderForm = modelform_factory(Order, fields=["email", "cents"])


@require_POST
def place(request):
    if not (form := OrderForm(request.POST)).is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():  # The order and its workflow: both, or neither.
        order = form.save()
        start(f"order-{order.pk}", checkout, order.pk, order.cents)
    return JsonResponse({"id": order.pk}, status=202)


@require_POST
def approve(request, id):
    """A real shop would let only its staff do this."""
    order = get_object_or_404(Order, pk=id)
    resolve(f"order-{order.pk}", "approved", True)
    return JsonResponse({"id": order.pk}, status=202)


@require_GET
def show(request, id):
    order = get_object_or_404(Order, pk=id)
    charges = [each.cents for each in order.charges.all()]
    return JsonResponse({"status": order.status, "charges": charges})


urlpatterns = [
    path("orders", place),
    path("orders/<int:id>", show),
    path("orders/<int:id>/approval", approve),
]
